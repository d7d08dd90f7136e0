"""What every other package builds on: errors, records, settings, hashes and the wording of messages."""
