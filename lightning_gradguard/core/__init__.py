"""The control path: from an update's statistics to a verdict, and from a finding to its report."""
