package iptables

import (
	"slices"
	"testing"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
)

func TestLostAdminRulesReturnInTheirOrder(t *testing.T) {
	const (
		drop   = "-s 203.0.113.9/32 -j DROP"
		accept = "-s 203.0.113.0/24 -j ACCEPT"
		last   = "-s 203.0.0.0/8 -j DROP"
		added  = "-s 198.51.100.9/32 -j DROP"
	)
	chain := Chain{"filter", "CNI-ADMIN"}
	restore := func(admin model.AdminChain, present, lost []string) []string {
		var s script
		have := Listing{chain: {Rules: present}}
		s.putBack(have, admin, lost, firewall.Target{})
		return s.preview(have, chain)
	}
	for name, c := range map[string]struct{ before, afterFlush, want []string }{
		"all are gone":              {[]string{drop, accept, last}, nil, []string{drop, accept, last}},
		"one was there twice":       {[]string{drop, accept, drop}, nil, []string{drop, accept}},
		"a new one has come":        {[]string{accept, last}, []string{added}, []string{added, accept, last}},
		"a reload lacks a drop":     {[]string{drop, accept, last}, []string{accept}, []string{drop, accept, last}},
		"a reload lacks the accept": {[]string{drop, accept, last}, []string{drop, last}, []string{drop, last}},
	} {
		admin := withPresentRules(model.AdminChain{Name: chain.Name, Rules: c.before}, c.afterFlush, true)
		if got := restore(admin, c.afterFlush, admin.Lost); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}

	// The kernel refuses the accept at first.
	admin := withPresentRules(model.AdminChain{Name: chain.Name, Rules: []string{drop, accept, last}}, nil, true)
	present := restore(admin, nil, []string{drop, last})
	admin = withPresentRules(admin, present, true)
	if got, want := restore(admin, present, admin.Lost), []string{drop, accept, last}; !slices.Equal(got, want) {
		t.Errorf("after a refusal: got %q, want %q", got, want)
	}
}
