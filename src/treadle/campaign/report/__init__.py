"""What a campaign has found."""
