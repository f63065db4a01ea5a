"""`rewind=True`: copies of a good state, the judgement that the present one is damaged, and the way back."""
