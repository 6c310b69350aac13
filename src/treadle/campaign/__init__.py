"""Many runs: policy, ledger, retention and report."""
