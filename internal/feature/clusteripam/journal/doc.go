// Package journal keeps a node's claims on a pool in files:
//
//	live/<attachment>.json   one for each attachment that has, or is getting, addresses
//	withdrawn/<claim>.json   given up here, but not yet in the cluster
//	locks/<attachment>       keeps calls for one attachment apart
//	outage                   the boot ID and uptime when the servers last failed to answer
//
// A claim is withdrawn by a rename, which needs neither the servers nor disk space.
// The modification times of withdrawn claims give their order, and not their age.
package journal
