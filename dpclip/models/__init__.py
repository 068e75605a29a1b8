"""CLIP, SigLIP and SigLIP 2 behind one interface, and the choice of what trains."""
