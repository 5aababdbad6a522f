"""The round: from one state to the next."""
