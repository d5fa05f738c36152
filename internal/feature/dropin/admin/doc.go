// Package admin is the operator's side of the drop-in. Its check for doctor finds out whether
// Nomad's bridge mode reaches this binary.
package admin
