"""The sources of draft tokens. Each implements `Proposer`, and a new one belongs here."""
