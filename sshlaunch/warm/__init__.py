"""All of --warm: `client` and `daemon` run on the launcher, and `node` on the nodes."""
