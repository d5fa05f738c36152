package policy

import (
	"context"
	"errors"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// choicesOnDisk returns the policy file that the configuration on disk gives each stored network.
// A network whose configuration is not there, or is faulty, keeps the file that it has.
func choicesOnDisk(h *reconcile.Host, configured conflist.Configuration) (choices []fileChoice, err error) {
	networks, networksErr := h.Store.Networks()
	inForce, domainsErr := FilesIn(h.Store).Read()
	for _, n := range networks {
		choice := fileChoice{Network: n.Name}
		cfg := configOf(configured.Files, n.Name)
		settings := configured.SettingsOf(n)
		switch {
		case cfg != nil:
			choice.File = FileOf(cfg)
		case settings != nil && settings.Err == nil:
			choice.File = FileOf(settings.Keys)
		default:
			choice.File = inForce.fileOf(n.Name)
		}
		choices = append(choices, choice)
	}
	return choices, errors.Join(networksErr, domainsErr)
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

// checkedChoices is choicesOnDisk for a caller that must not go on past a faulty file.
func checkedChoices(ctx context.Context, h *reconcile.Host, configured conflist.Configuration) ([]fileChoice, error) {
	choices, err := choicesOnDisk(h, configured)
	if err != nil {
		return nil, err
	}
	for _, choice := range choices {
		if err := checkConflists(configured.Files, choice.Network); err != nil {
			return nil, command.Usage(err)
		}
		if err := checkChoice(ctx, h, configured, choice); err != nil {
			return nil, nothingChanged(choice.Network, err)
		}
	}
	return choices, nil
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
	cfg := configOf(configured.Files, choice.Network)
	settings := configured.SettingsOf(*h.Store.Network(choice.Network))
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

// nothingChanged is the error of a command that has stopped at a fault in a network's files.
func nothingChanged(network string, fault error) error {
	return command.Usagef("network %s: %w; nothing was changed", network, fault)
}

func editsOf(choices []fileChoice) (edits []reconcile.Edit) {
	for _, choice := range choices {
		edits = append(edits, choice)
	}
	return edits
}
