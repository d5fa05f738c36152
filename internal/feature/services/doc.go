// Package services is the feature behind the key "services": a name and one address for each of Nomad's services.
//
// The folder has these packages:
//
//	services  how the feature takes part in a transaction, in doctor and in the metrics, and the table that guards the resolver
//	catalog   the values: services, their instances, and which of those get traffic
//	balancer  the nftables table that leads from a service's address to an instance
//	listing   the list that the commands print
//	remote    `nomad-bridge services`
//	follow    how the agent learns of Nomad's services, and of which instances are ready
//	resolver  the nameserver that the containers ask
//	serve     the agent's side, which runs follow and resolver; the plugin links none of the three
package services
