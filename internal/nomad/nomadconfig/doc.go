// Package nomadconfig reads the Nomad agent's configuration files as Nomad does, and
// returns the few settings that concern container networks.
package nomadconfig
