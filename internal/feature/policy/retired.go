package policy

import (
	"path/filepath"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// Nomad reads conflists only when it starts. So after the operator has taken a network out from under
// a policy file, its calls may go on naming that file. The ledger notes each such retirement, with
// the directory of the conflist. A call that names a retired file counts only if that conflist names
// the file again, or can no longer be read. When in doubt, the policy holds.
//
// Having no file is retired in the same way, when the operator gives a network its first.

const retiredSuffix = ".retired"

func retirementName(network, policyFile string) string {
	return ledger.HashedName(network+"\x00"+policyFile) + retiredSuffix
}

// callsChoice returns the file that a call puts its network under. That is the one which the call names,
// unless another has taken its place.
func callsChoice(h *reconcile.Host, cfg *config.Network) fileChoice {
	choice := fileChoice{Network: cfg.Name, File: FileOf(cfg), FromRuntime: true}
	dirs := retiredIn(h.Store, choice)
	if len(dirs) == 0 {
		return choice
	}
	inForce := storedPart(h.Store).fileOf(cfg.Name)
	if inForce != "" && inForce == choice.File {
		return choice
	}

	successor, retired := successorOf(h, choice, dirs)
	switch {
	case !retired:
	case inForce != "":
		choice.File = inForce
	case h.Store.Network(cfg.Name) == nil:
		// The ledger has dropped the network while it was idle, and the operator's choice with it.
		choice.File = successor
	}
	return choice
}

// outdatedChoices returns those of the calls' choices that would bring a retired file back.
func outdatedChoices(h *reconcile.Host, inForce Part, edits []reconcile.Edit) (outdated []fileChoice) {
	for _, choice := range reconcile.EditsOf[fileChoice](edits) {
		isNews := choice.FromRuntime && choice.File != inForce.fileOf(choice.Network)
		if !isNews {
			continue
		}
		if _, retired := successorOf(h, choice, retiredIn(h.Store, choice)); retired {
			outdated = append(outdated, choice)
		}
	}
	return outdated
}

// retiredIn returns the conflist's directory as the note of a retirement has it, and as its spare does.
// There is none if the operator has never retired the chosen file.
func retiredIn(store ledger.Store, choice fileChoice) (dirs []string) {
	f := FilesIn(store)
	name := retirementName(choice.Network, choice.File)
	for _, path := range []string{f.path(name), f.sparePath(name)} {
		if dir, err := files.ReadRaw(path); err == nil {
			dirs = append(dirs, string(dir))
		}
	}
	return dirs
}

// successorOf returns the file that the network's conflist in one of dirs names, and whether that is
// another than the chosen one.
func successorOf(h *reconcile.Host, choice fileChoice, dirs []string) (file string, retired bool) {
	for _, dir := range dirs {
		conflists, _ := conflist.Load(h.Features.Schema(), []string{dir}) // After an error there are none.
		if cfg := configOf(conflists, choice.Network); cfg != nil {
			return FileOf(cfg), FileOf(cfg) != choice.File
		}
	}
	return "", false
}

// noteRetirements notes each file that a conflist on disk has just displaced. It needs the host lock.
func noteRetirements(f Files, c reconcile.Change) error {
	for _, choice := range reconcile.EditsOf[fileChoice](c.Edits) {
		old := PartOf(c.Before).fileOf(choice.Network)
		displaces := choice.ConflistDir != "" && old != choice.File
		if !displaces {
			continue
		}
		dir, err := filepath.Abs(choice.ConflistDir)
		if err != nil {
			return err
		}
		if err := f.write(retirementName(choice.Network, old), []byte(dir)); err != nil {
			return err
		}
	}
	return nil
}
