package reconcile

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// firewallSyncer is the model.Syncer of the networks' own rules. It covers both backends, since a
// network may move from one to the other, and the accepts of either are in iptables.
type firewallSyncer struct {
	conn *nft.Conn
	want model.Rules
	// thorough reads the admin chains even where that is costly.
	thorough bool
	// leaving names links that need no guard of ours, whatever their route_localnet says.
	leaving []string

	// admin is what is known of the operator's admin chains. Each look brings it up to date.
	admin []model.AdminChain
	// found adds up the findings of all looks.
	found firewall.Findings
	// last is the latest look alone.
	last firewall.Findings
	// iptablesFailed says that the latest look could not read or write iptables.
	iptablesFailed bool
}

func (t *transaction) newFirewall(want model.Rules, admin []model.AdminChain, leaving []string) *firewallSyncer {
	return &firewallSyncer{conn: &t.nft, want: want, thorough: t.Depth == Thorough, leaving: leaving, admin: admin}
}

func (s *firewallSyncer) Diff(ctx context.Context) model.Report {
	return s.sync(ctx, firewall.Backend.Diff)
}

// Apply first puts back the operator's rules that a flush has taken along with ours, so that those
// are in place before ours let traffic through.
func (s *firewallSyncer) Apply(ctx context.Context) model.Report {
	restored := s.iptables().RestoreAdminChains(ctx, firewall.Target{Rules: s.want})
	s.admin = restored.Admin
	s.found.Merge(restored)
	report := model.Report{Drift: restored.Drift}
	report.Add(s.sync(ctx, firewall.Backend.Apply))
	return report
}

func (s *firewallSyncer) iptables() iptables.Backend {
	return iptables.Backend{Thorough: s.thorough, Admin: s.admin}
}

// step is a backend's Diff or Apply.
type step func(firewall.Backend, context.Context, firewall.Target) (firewall.Findings, error)

// sync makes before it breaks: a guard that nobody asks for goes in a second pass, once the guards
// that take its place are known to be written, perhaps to the other backend.
func (s *firewallSyncer) sync(ctx context.Context, run step) model.Report {
	target := firewall.Target{Rules: s.want, Sealed: sealedFamilies(s.admin)}
	report := s.pass(ctx, run, target)
	target.RetiredGuards = s.needlessGuards(report.Failures)
	if len(target.RetiredGuards) == 0 || s.iptablesFailed || ctx.Err() != nil {
		return report
	}
	report.Failures = nil
	report.Add(s.pass(ctx, run, target))
	return report
}

func (s *firewallSyncer) pass(ctx context.Context, run step, target firewall.Target) (report model.Report) {
	s.last = firewall.Findings{}
	for _, name := range []model.Backend{model.NFTables, model.IPTables} {
		var backend firewall.Backend = nftables.Backend{Conn: s.conn}
		if name == model.IPTables {
			backend = s.iptables()
		}
		found, err := run(backend, ctx, target)
		s.last.Merge(found)
		report.Fail(model.Failure{Area: model.InFirewall, Backend: name, LeavesRules: true}, err)
		report.Fail(model.Failure{Area: model.InFirewall, Backend: name}, found.Fault)
		if name == model.IPTables {
			s.admin = found.Admin
			s.iptablesFailed = err != nil || found.Fault != nil
		}
	}
	report.Drift = s.last.Drift
	s.found.Update(s.last)
	return report
}

// needlessGuards returns those that the last pass has kept although they guard nothing.
func (s *firewallSyncer) needlessGuards(failures []model.Failure) []model.LinkPattern {
	inPlace := slices.DeleteFunc(slices.Clone(s.want.LoopbackGuards), func(g model.LoopbackGuard) bool {
		return slices.ContainsFunc(failures, func(f model.Failure) bool { return f.Backend == g.Backend })
	})
	return slices.DeleteFunc(slices.Clone(s.last.OrphanGuards), func(link model.LinkPattern) bool {
		// The guard of every link is also all that closes the localhost ports of the subnets that
		// were made with it, so it stays for as long as the rules of one such subnet do.
		servesOrphans := link == model.EveryLink && len(s.last.Orphans) > 0
		return servesOrphans || needsGuard(link, inPlace, s.leaving)
	})
}

// retryIsUseless reports whether another round would find the same. The iptables backend has made
// its own second tries, and only a stock plugin can write the rules that are Lost.
func (s *firewallSyncer) retryIsUseless() bool { return s.iptablesFailed || len(s.last.Lost) > 0 }

// lastingFailures returns what is still wrong after the last round, although no write has failed.
// A look alone has not tried to put the operator's rules back, and so does not count their loss.
func (s *firewallSyncer) lastingFailures(looksOnly bool) []model.Failure {
	var report model.Report
	if s.last.Unread {
		report.Fail(model.Failure{Area: model.InFirewall, LeavesRules: true},
			errors.New("some of the host's rules could not be read; check that `iptables-save` and `nft list ruleset` work"))
	}
	for _, chain := range s.admin {
		if len(chain.Lost) > 0 && !looksOnly {
			report.Fail(model.Failure{Area: model.InAdminChains, Family: chain.Family}, lostAdminRule(chain))
		}
	}
	return report.Failures
}

func lostAdminRule(chain model.AdminChain) error {
	return fmt.Errorf("nothing is forwarded for containers, because a flush took your rule `%s -A %s %s` and it cannot be put back; "+
		"restore what it needs, such as its ipset, and run `%s repair`, or give it up with `repair --acknowledge`",
		iptables.Program(chain.Family), chain.Name, chain.Lost[0], config.PluginName)
}

// sealedFamilies returns those in which rules of the operator's are still lost.
func sealedFamilies(chains []model.AdminChain) (families []model.Family) {
	for _, chain := range chains {
		if len(chain.Lost) > 0 {
			families = append(families, chain.Family)
		}
	}
	return families
}
