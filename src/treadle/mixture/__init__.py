"""Data-mixture search: proposes mixtures and runs them as a campaign."""
