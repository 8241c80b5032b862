"""The mathematics: schedules, time sampling and processes."""
