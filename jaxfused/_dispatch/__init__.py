"""The layer all ops share: choice of back end, batching, derivatives and sharding."""
