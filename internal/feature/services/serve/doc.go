// Package serve is the agent's side of service names and addresses. It puts what Nomad says into force, and
// runs the resolver.
//
// Package follow feeds a [Keeper], and the resolver reads from it. The keeper has a catalog of what should be in
// force, and a view of what is.
//
//	supervise.go   runs each task for as long as some network has the key
//	follow.go      chooses the way to Nomad, and runs package follow
//	keeper.go      takes the instances of each service, and hands out the view
//	ports.go       finds the container behind an instance's mapped port
//	writer.go      stores what has changed, in one transaction, and then updates the view
//	nameserver*.go runs the resolver on the gateways in the ledger, and tells an ADD where it listens
//	answers.go     answers `nomad-bridge services`
//	problems.go    what doctor and /healthz are told
package serve
