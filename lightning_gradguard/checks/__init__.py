"""One module for each kind of fault: evidence in, a finding out."""
