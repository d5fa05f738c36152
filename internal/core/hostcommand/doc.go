// Package hostcommand adds to package command what a command needs to work on a node: the flags that say
// where Nomad's configuration and the conflists are, and a handle on the host.
//
// A feature brings commands to the plugin or the agent by implementing the optional interfaces in feature.go.
//
// The package is linked into every CNI call, so it does no work at package level.
package hostcommand
