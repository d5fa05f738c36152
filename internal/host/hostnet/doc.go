// Package hostnet makes the host's own links match a model.Links: bridges with their
// gateways, the host's links to macvlan and ipvlan networks, the host's ends of the veths,
// routes to containers, and the sysctls of all these.
//
// Diff and Apply (sync.go) make one pass. It first removes what is listed as unused, then
// goes through the bridges, host links, veths and routes, and turns forwarding on last.
//
// Other programs have links here too, so nothing is removed unless we own it. A bridge that
// we created is known by its MAC (Ours). Whatever else we have added or turned on is listed
// in a model.Owned, from which UpdateOwned (owned.go) works out what must be undone.
//
// The other files answer questions about the host's addresses and routes, and change nothing.
package hostnet
