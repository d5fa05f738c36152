// Package follow learns from Nomad which instances each service has, and which of them are ready.
//
// Those are two signals, and both are needed. Nomad registers an instance before its task listens, and
// deregisters it while its checks still pass. Every agent reads the registry itself. But the results of checks
// live only on the client that runs them, so each agent polls its own client, and publishes a report with a
// verdict on each of its node's instances. The reports travel through a [journal.Channel].
//
// An instance that its node's report does not mention is not ready, so it cannot get traffic in the moment
// between its registration and the report. A node with no report has no agent, and its instances all count.
//
// An agent may also stop and leave its report behind. There are no general heartbeats. Instead an agent renews its
// report every 20 seconds while one of its instances is not ready. If a node with such an instance publishes nothing
// for about a minute, the others take its agent for stopped, and send traffic to all of its instances.
//
// When a request to Nomad fails, each loop keeps what it last knew, and tries again.
//
//	follow.go     starts the loops
//	instances.go  joins registrations and verdicts, and feeds the keeper
//	registry.go   follows the registry, in one session after another
//	session*.go   one set of streams and lists, and when it ends
//	queue.go      which service is read next
//	merge.go      orders what the streams and the reads say
//	client.go     finds this node's Nomad client
//	checks.go     polls its checks
//	verdict.go    judges an instance by their results
//	report.go     a report, and how it is stored
//	exchange.go   follows the other nodes' reports
//	publish.go    writes this node's
//	silence.go    notices agents that have stopped, and removes the reports of nodes that have gone
//	problems.go   what doctor is told
package follow
