package policy

import (
	"cmp"
	"context"
	"errors"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// choicesOnDisk returns the policy file that the configuration on disk gives each network of the ledger.
// A network whose configuration is not there, or is faulty, keeps the file that it has.
func choicesOnDisk(h *reconcile.Host, configured conflist.Configuration) (choices []fileChoice, err error) {
	networks, networksErr := h.Store.Networks()
	inForce, realmsErr := FilesIn(h.Store).Read()
	for _, name := range inForce.networks() {
		if h.Store.Network(name) == nil { // Its file is lost.
			networks = append(networks, model.Network{Name: name})
		}
	}
	for _, n := range networks {
		choice := fileChoice{Network: n.Name}
		cfg := configOf(configured.Files, n.Name)
		settings := configured.SettingsOf(n)
		switch {
		case cfg != nil:
			choice = operatorsChoice(cfg)
		case settings != nil && settings.Err == nil:
			choice.File = FileOf(settings.Keys)
		default:
			choice.File = inForce.fileOf(n.Name)
		}
		choices = append(choices, choice)
	}
	return choices, errors.Join(networksErr, realmsErr)
}

// configOf returns the configuration that a runtime would serve a network from, or nil.
func configOf(conflists []*conflist.File, network string) *config.Network {
	for _, f := range conflists {
		if f.InForce() && f.Name == network {
			return f.Network
		}
	}
	return nil
}

// intent is what the operator's files ask for.
type intent struct {
	// choices are those of the stored networks whose files are sound.
	choices []fileChoice
	// unused are the plans of the networks that name a sound policy file, and that no call has stored yet.
	unused []*plan.Plan
	// faults are those of all other networks.
	faults []networkFault
}

// networkFault is why a network cannot be brought in line with the operator's files.
type networkFault struct {
	network string
	err     error
}

// readIntent reads and checks the files of the networks that are selected.
func readIntent(ctx context.Context, h *reconcile.Host, configured conflist.Configuration, selected func(string) bool) (intent, error) {
	var in intent
	choices, err := choicesOnDisk(h, configured)
	if err != nil {
		return in, err
	}
	for _, choice := range choices {
		if !selected(choice.Network) {
			continue
		}
		if err := checkChoice(ctx, h, configured, choice); err != nil {
			in.faults = append(in.faults, networkFault{choice.Network, err})
			continue
		}
		in.choices = append(in.choices, choice)
	}
	for _, f := range configured.Files {
		namesPolicy := f.InForce() && f.Network != nil && FileOf(f.Network) != ""
		if namesPolicy && selected(f.Name) && h.Store.Network(f.Name) == nil {
			in.addUnused(h.Plan(ctx, f.Network, config.Call{}))
		}
	}
	return in, nil
}

func (in *intent) addUnused(p *plan.Plan) {
	_, fileErr := readPolicy(FileOf(p.Config))
	if err := cmp.Or(p.Fault, fileErr); err != nil {
		in.faults = append(in.faults, networkFault{p.Config.Name, err})
		return
	}
	in.unused = append(in.unused, p)
}

// soundIntent is readIntent for a command, which must not go on past a faulty file.
func soundIntent(ctx context.Context, h *reconcile.Host, configured conflist.Configuration) (intent, error) {
	in, err := readIntent(ctx, h, configured, func(string) bool { return true })
	if err == nil && len(in.faults) > 0 {
		first := in.faults[0]
		err = command.Usagef("network %s: %w; nothing was changed", first.network, first.err)
	}
	return in, err
}

// checkConflists fails if a conflist of the network has an entry of ours that cannot be read.
func checkConflists(conflists []*conflist.File, network string) error {
	for _, f := range conflists {
		unreadable := f.Own() >= 0 && f.Network == nil && len(f.Faults) > 0
		if f.Name == network && unreadable {
			return f.Explain(f.Faults[0])
		}
	}
	return nil
}

// checkChoice fails if the network's configuration is faulty, or the policy file that it names.
func checkChoice(ctx context.Context, h *reconcile.Host, configured conflist.Configuration, choice fileChoice) error {
	if err := checkConflists(configured.Files, choice.Network); err != nil {
		return err
	}
	cfg := configOf(configured.Files, choice.Network)
	var settings *conflist.Settings
	if stored := h.Store.Network(choice.Network); stored != nil {
		settings = configured.SettingsOf(*stored)
	}
	var fault error
	switch {
	case cfg != nil && choice.File != "":
		fault = h.Plan(ctx, cfg, config.Call{}).Fault
	case settings != nil:
		fault = settings.Err
	}
	if fault != nil || choice.File == "" {
		return fault
	}
	_, err := readPolicy(choice.File)
	return err
}

func editsOf(choices []fileChoice) (edits []reconcile.Edit) {
	for _, choice := range choices {
		edits = append(edits, choice)
	}
	return edits
}
