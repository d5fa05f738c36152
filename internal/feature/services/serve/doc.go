// Package serve is the agent's side of service names and addresses. It puts what Nomad says into force, and
// runs the resolver.
package serve
