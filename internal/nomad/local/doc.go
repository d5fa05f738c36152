// Package local is Nomad as this host has it: the client that runs here, the templates in its
// configuration, and the ways to its API that the operator has set up for the agent.
package local
