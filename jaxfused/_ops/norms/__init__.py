"""RMSNorm and LayerNorm, with the residual sum before them and the rotation after."""
