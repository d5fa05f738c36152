// Package serve is the agent's side of service names and addresses. It puts what Nomad says into force, and
// runs the resolver.
//
// A [Keeper] stands between the two. It has a catalog of what should be in force, and a view of what is.
//
//	supervise.go   runs each task for as long as some network has the key
//	keeper.go      takes the instances of each service, and hands out the view
//	ports.go       finds the container behind an instance's mapped port
//	writer.go      stores what has changed, in one transaction, and then updates the view
//	problems.go    what doctor and /healthz are told
package serve
