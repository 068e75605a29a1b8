"""`dpclip inspect`: what training would see, for the data's owner."""
