// Package cli is the operator's side of nomad-bridge-cni: flags in, tables or JSON out. It has
// one file for each command. Features add their own commands, and core/command has the plumbing.
//
// It is linked into every CNI call, so it does no work at package level.
package cli
