package policy

import (
	"errors"
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// The veths' labels are a part of the ledger that the kernel keeps. They are read with the feature's
// files, and written with them, before any table lets a container through.

// labelling is what one look at the host's links has found. The zero value stands for no look.
type labelling struct {
	// labels are those that the veths have, and those that a transaction is about to give outsiders.
	labels []label
	// aliases has that of every veth, by its name.
	aliases map[string]string
}

func (l labelling) looked() bool { return l.aliases != nil }

func readLabelling() (labelling, error) {
	links, err := rtnl.Host.Links()
	if err != nil {
		return labelling{}, err
	}
	names := map[int]string{}
	for _, link := range links {
		names[link.Index] = link.Name
	}
	found := labelling{aliases: map[string]string{}}
	for _, link := range links {
		if link.Kind != "veth" {
			continue
		}
		found.aliases[link.Name] = link.Alias
		if l, ok := parseLabel(spec.VethPair{Veth: link.Name, Bridge: names[link.Master]}, link.Alias); ok {
			found.labels = append(found.labels, l)
		}
	}
	return found, nil
}

// names reports whether some label names a network.
func (l labelling) names(network string) bool {
	return slices.ContainsFunc(l.labels, func(one label) bool { return one.Network == network })
}

// on returns the label of a veth, or nil.
func (l labelling) on(veth string) *label {
	if i := slices.IndexFunc(l.labels, func(one label) bool { return one.veth() == veth }); i >= 0 {
		return &l.labels[i]
	}
	return nil
}

// withOutsiders adds a label for each of a network's containers whose veth exists and has none.
func (l labelling) withOutsiders(network string, members []spec.Member) labelling {
	l.labels = slices.Clip(l.labels)
	for _, m := range members {
		m.Network = network
		_, exists := l.aliases[m.Veths[0].Veth]
		if exists && l.on(m.Veths[0].Veth) == nil {
			l.labels = append(l.labels, label{Member: m})
		}
	}
	return l
}

// storeLabels labels the veths that are under a policy after a change, and clears those that have left one.
func storeLabels(c reconcile.Change) (err error) {
	have := PartOf(c.After).labelling
	left := leavingNetworks(c)
	moved := !slices.Equal(PartOf(c.Before).networks(), PartOf(c.After).networks())
	if moved {
		// This may take back an earlier change, whose labels the part does not know.
		now, err := readLabelling()
		if err != nil {
			return err
		}
		have = labelling{labels: slices.Concat(have.labels, now.labels), aliases: now.aliases}
	}

	want := map[string]string{}
	for _, l := range have.labels {
		l.File = PartOf(c.After).fileOf(l.Network)
		switch {
		case l.File != "":
			want[l.veth()] = l.alias()
		case slices.Contains(left, l.Network):
			want[l.veth()] = ""
		}
	}
	for _, l := range recordedLabels(c) {
		want[l.veth()] = l.alias()
	}
	for veth, alias := range want {
		if have.aliases[veth] != alias {
			err = errors.Join(err, rtnl.SetAlias(veth, alias))
		}
	}
	if err != nil {
		return fmt.Errorf("label the veths that are under a policy: %w", err)
	}
	return nil
}

// leavingNetworks returns the networks that a change may take out from under a policy.
func leavingNetworks(c reconcile.Change) []string {
	networks := PartOf(c.Before).networks()
	for _, choice := range reconcile.EditsOf[fileChoice](c.Edits) {
		if !slices.Contains(PartOf(c.After).outdated, choice) {
			networks = append(networks, choice.Network)
		}
	}
	for _, n := range c.After.Disowned {
		networks = append(networks, n.Name)
	}
	return networks
}

// recordedLabels returns those that the running records call for. On the fast path, only the record
// that the change stores can lack any.
func recordedLabels(c reconcile.Change) (labels []label) {
	put := reconcile.RecordPut(c.Edits)
	for _, stored := range PartOf(c.After).Realms {
		d := withoutMembers(c.After, stored)
		for _, rec := range c.After.In(model.Attached) {
			mayLack := c.Depth >= reconcile.Whole || rec == put
			if mayLack && stored.Network(rec.Network.Name) != nil {
				labels = append(labels, labelsOf(rec, d)...)
			}
		}
	}
	return labels
}
