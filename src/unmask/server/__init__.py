"""An HTTP server for one model, with a playground."""
