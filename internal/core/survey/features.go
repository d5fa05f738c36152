package survey

import (
	"context"
	"net/netip"

	"nomad-bridge-cni/internal/linux/nft"
)

// Checker is a feature that takes part in doctor's examination.
type Checker interface {
	// Checks is called once for each survey, before any check runs. It reports nothing itself.
	Checks(x *Survey) Checks
}

// Checks is a feature's part in one examination. Any field may be left empty.
type Checks struct {
	// At has the feature's own checks, by the stage at which they run.
	At map[Stage]func(context.Context)

	// The other fields tell the core's checks what only the feature knows.

	// Transactions returns the feature's writes to nftables, for the trial of the netlink buffers.
	Transactions func() []Transaction
	// Explains reports whether the feature has a finding of its own for this fault of a network's plan.
	Explains func(fault error) bool
	// NarrowestWay returns what limits a network's MTU in place of the uplink, or nil.
	NarrowestWay func(Network) *Bottleneck
	// Admits says in words how the feature limits the clients of a port, or returns "".
	Admits func(Port) string
	// DropsPing says why the feature drops a container's pings on purpose, or returns "".
	DropsPing func(from, to netip.Addr) string
}

// Stage is a place among the core's checks where the features' checks run. Findings of one
// severity are listed in the order in which they were reported.
type Stage int

// The stages, in the order in which they run.
const (
	// AfterDrift is for checks that compare a feature's files with what is in force.
	AfterDrift Stage = iota
	// AfterFirewalls is for checks that follow packets. Survey.Firewalls is set from here on.
	AfterFirewalls
	// AfterHost is for checks of how a feature is installed.
	AfterHost
	// AfterProbes is for checks that send real packets. It is reached only under Input.Probe.
	AfterProbes
)

// Transaction is a write to nftables that must fit the netlink buffers as a whole.
type Transaction struct {
	// Write is given a connection to an empty network namespace.
	Write func(context.Context, *nft.Conn) error
	// Loss says what cannot be done if it does not fit, and Severity how bad that is now.
	Loss     string
	Severity Severity
}

// Bottleneck is the part of a way that has the lowest MTU.
type Bottleneck struct {
	Name string
	MTU  int
}

// Table is a feature's own list in the report.
type Table struct {
	// Key is its name in the report's JSON.
	Key    string
	Header []string
	Rows   []Row
}

// Row is a line of a Table. In the report's JSON it is encoded as it is.
type Row interface {
	// Cells returns a text for each column of the header.
	Cells() []string
	Failed() bool
}

// Note is a fact in the report that is no fault.
type Note struct {
	// Key and Value are its form in the report's JSON, and Sentence is what is printed.
	Key, Value string
	Sentence   string
}

// RunFeatures runs the checks that the features have for a stage.
func (x *Survey) RunFeatures(ctx context.Context, stage Stage) {
	for _, feature := range x.features {
		if check := feature.At[stage]; check != nil {
			check(ctx)
		}
	}
}

// FeatureTransactions returns the Transactions of all features.
func (x *Survey) FeatureTransactions() (all []Transaction) {
	for _, feature := range x.features {
		if feature.Transactions != nil {
			all = append(all, feature.Transactions()...)
		}
	}
	return all
}

// FeatureExplains reports whether any feature Explains a fault.
func (x *Survey) FeatureExplains(fault error) bool {
	for _, feature := range x.features {
		if feature.Explains != nil && feature.Explains(fault) {
			return true
		}
	}
	return false
}

// FeatureNarrowestWay returns the first NarrowestWay that a feature knows for a network, or nil.
func (x *Survey) FeatureNarrowestWay(n Network) *Bottleneck {
	for _, feature := range x.features {
		if feature.NarrowestWay == nil {
			continue
		}
		if way := feature.NarrowestWay(n); way != nil {
			return way
		}
	}
	return nil
}

// FeatureAdmits returns the first limit that a feature puts on a port's clients, or "".
func (x *Survey) FeatureAdmits(p Port) string {
	for _, feature := range x.features {
		if feature.Admits == nil {
			continue
		}
		if limit := feature.Admits(p); limit != "" {
			return limit
		}
	}
	return ""
}

// FeatureDropsPing returns the first reason that a feature has to drop a ping, or "".
func (x *Survey) FeatureDropsPing(from, to netip.Addr) string {
	for _, feature := range x.features {
		if feature.DropsPing == nil {
			continue
		}
		if reason := feature.DropsPing(from, to); reason != "" {
			return reason
		}
	}
	return ""
}
