"""Regular expressions and JSON Schemas, compiled to finite automata."""
