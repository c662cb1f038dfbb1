"""ESN: a frozen ViT, one isolated head per stage, an energy anchor and a temperature vote."""
