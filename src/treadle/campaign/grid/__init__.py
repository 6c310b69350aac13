"""The settings of a campaign, and the policies that choose among them."""
