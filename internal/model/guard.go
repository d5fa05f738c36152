package model

import "strings"

// LoopbackGuard keeps 127.0.0.0/8 off a link that leads to containers. It restores the check
// that route_localnet turns off there.
type LoopbackGuard struct {
	Backend Backend
	Link    LinkPattern
}

// LinkPattern is a link's name or, if it ends in "+", the start of many.
type LinkPattern string

const (
	// EveryLink is for networks that do not say which links are theirs.
	EveryLink LinkPattern = "+"
	// PTPLinks are the host's ends of the stock ptp plugin's veths, whose names are random.
	PTPLinks LinkPattern = "veth+"
)

// Prefix returns the pattern without its "+", and whether it had one.
func (p LinkPattern) Prefix() (start string, many bool) { return strings.CutSuffix(string(p), "+") }

// Matches reports whether the pattern stands for the link of that name.
func (p LinkPattern) Matches(name string) bool {
	start, many := p.Prefix()
	return name == start || (many && strings.HasPrefix(name, start))
}
