package policy

import (
	"context"
	"maps"
	"slices"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// transactions returns the writes that doctor tries against the netlink buffers: that of the
// policies in force, and that of the policies on disk if they differ.
func (e examination) transactions() (all []survey.Transaction) {
	inForce := realmsIn(e.Seen.Snapshot)
	if len(inForce) > 0 {
		all = append(all, survey.Transaction{
			Write:    writeOf(inForce),
			Loss:     "the policy in force cannot be restored after a firewall reload or a reboot",
			Severity: survey.ErrorIf(e.Drifted(model.Missing)),
		})
	}
	onDisk := policiesOnDisk(e.Survey)
	if len(onDisk) > 0 && !maps.Equal(textsOf(onDisk), textsOf(inForce)) {
		all = append(all, survey.Transaction{
			Write:    writeOf(onDisk),
			Loss:     "the policy on disk cannot be loaded",
			Severity: survey.Error,
		})
	}
	return all
}

// writeOf returns a function that writes the tables of all the policies in one batch, as a real
// transaction does.
func writeOf(policies []spec.Realm) func(context.Context, *nft.Conn) error {
	return func(ctx context.Context, conn *nft.Conn) error {
		differences, err := conn.Compare(ctx, "", tables.Of(policies, tables.Orphans{}))
		if err != nil {
			return err
		}
		_, err = conn.Write(ctx, differences...)
		return err
	}
}

// policiesOnDisk returns what the firewall would hold with every valid policy file in force,
// on the networks that have been used and on those that only a conflist describes.
func policiesOnDisk(x *survey.Survey) []spec.Realm {
	snapshot := x.Seen.Snapshot
	choices, _ := choicesOnDisk(x.Host, x.Configuration(x.Files)) // checkPending reports a failure.
	for _, n := range x.Networks {
		unused := snapshot.Network(n.Config.Name) == nil
		if unused && n.Fault == nil {
			snapshot = snapshot.WithNetwork(n.Network)
			choices = append(choices, fileChoice{Network: n.Config.Name, File: FileOf(n.Config)})
		}
	}
	return realmsWith(snapshot, groupByFile(choices)...)
}

// groupByFile returns a realm for each policy file. It leaves out the files that are
// faulty, which checkFiles reports.
func groupByFile(choices []fileChoice) (realms []StoredRealm) {
	for _, choice := range choices {
		if choice.File == "" {
			continue
		}
		network := Network{Name: choice.Network}
		at := slices.IndexFunc(realms, func(d StoredRealm) bool { return d.File == choice.File })
		if at >= 0 {
			realms[at].Networks = append(realms[at].Networks, network)
			continue
		}
		text, err := readPolicy(choice.File)
		if err == nil {
			realms = append(realms, StoredRealm{File: choice.File, Text: text, Networks: []Network{network}})
		}
	}
	return realms
}

// textsOf returns each policy's text by its file.
func textsOf(policies []spec.Realm) map[string]string {
	texts := map[string]string{}
	for _, p := range policies {
		texts[p.File] = p.Text
	}
	return texts
}
