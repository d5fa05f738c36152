// Package cli holds the operator's commands of nomad-cluster-ipam. Each works on the networks
// whose conflists name that plugin, through the same Nomad Variables as the plugin's calls.
package cli
