package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// label says who is behind a veth that is under a policy. It is kept in the alias of the host's end,
// which outlasts both the ledger and the ruleset, and which no container can change:
//
//	nomad-bridge-cni "apps" "/etc/policy.json" 172.26.80.2,fd00::2 0a:58:ac:1a:50:02 "prod" "db" "main" false
//
// So a container that has lost its record is still known, and is not taken at its own word.
type label struct {
	// Member has one veth.
	spec.Member
	File string
	// nameless means that the alias had no room for the job. Without its record, the container is closed.
	nameless bool
}

const labelPrefix = config.PluginName + " "

func (l label) veth() string { return l.Veths[0].Veth }

// alias returns the label as text. If that is too long, it leaves out the job, and then more.
func (l label) alias() string {
	var addrs []string
	for _, addr := range l.Addrs {
		addrs = append(addrs, addr.String())
	}
	parts := []string{fmt.Sprintf(" %q", l.File), " " + strings.Join(addrs, ",")}
	if !l.nameless {
		parts = append(parts, fmt.Sprintf(" %s %q %q %q %t", l.Veths[0].MAC, l.Job.Namespace, l.Job.ID, l.Job.Group, l.Job.Standalone))
	}
	text := fmt.Sprintf("%s%q", labelPrefix, l.Network)
	for _, part := range parts {
		if len(text)+len(part) > rtnl.MaxAlias {
			break
		}
		text += part
	}
	return strings.TrimSpace(text)
}

// parseLabel reads the alias of a veth, and reports whether that is a label.
func parseLabel(veth spec.VethPair, alias string) (l label, ok bool) {
	text, ours := strings.CutPrefix(alias, labelPrefix)
	if !ours {
		return l, false
	}
	var addrs string
	fields, err := fmt.Sscanf(text, "%q %q %s %s %q %q %q %t",
		&l.Network, &l.File, &addrs, &veth.MAC, &l.Job.Namespace, &l.Job.ID, &l.Job.Group, &l.Job.Standalone)
	l.nameless = err != nil
	l.Veths = []spec.VethPair{veth}
	for item := range strings.SplitSeq(addrs, ",") {
		if addr, err := netip.ParseAddr(item); err == nil {
			l.Addrs = append(l.Addrs, addr)
		}
	}
	return l, fields > 0
}

// labelsOf returns those for a record's veths. It leaves out an interface that is outside the realm.
func labelsOf(rec *model.Attachment, d spec.Realm) (labels []label) {
	for _, iface := range rec.Interfaces {
		alone := *rec
		alone.Interfaces = []model.Interface{iface}
		m := spec.MemberOf(&alone)
		if len(m.Veths) > 0 && slices.ContainsFunc(m.Addrs, d.Covers) {
			labels = append(labels, label{Member: m, File: d.File})
		}
	}
	return labels
}
