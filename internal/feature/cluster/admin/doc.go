// Package admin is the operator's side of cluster networks: doctor's checks of this node's
// place in each and of the ways to the other nodes, and the metrics.
//
// It is linked into the plugin, so it never talks to Nomad's API. It reads the files that the
// agent writes, and runs the agent's program to ask about other nodes.
package admin
