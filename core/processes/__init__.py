"""The processes that fedbeam owns: starting them, calling into them and stopping them."""
