"""What is known of other people's releases: version boundaries and known issues, each with its source."""
