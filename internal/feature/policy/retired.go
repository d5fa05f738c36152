package policy

import (
	"path/filepath"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// Nomad reads conflists only when it starts. So after the operator has taken a network out from under
// a policy file, its calls may go on naming that file. The ledger notes each such retirement, with
// the directory of the conflist. A call that names a retired file counts only if that conflist names
// the file again, or can no longer be read. When in doubt, the policy holds.

const retiredSuffix = ".retired"

func retirementName(network, policyFile string) string {
	return ledger.HashedName(network+"\x00"+policyFile) + retiredSuffix
}

// outdatedChoices returns those of the calls' choices that would bring a retired file back.
func outdatedChoices(h *reconcile.Host, inForce Part, edits []reconcile.Edit) (outdated []fileChoice) {
	for _, choice := range reconcile.EditsOf[fileChoice](edits) {
		isNews := choice.FromRuntime && choice.File != inForce.fileOf(choice.Network)
		if isNews && isRetired(h, choice) {
			outdated = append(outdated, choice)
		}
	}
	return outdated
}

// isRetired reports whether the operator has retired the chosen file, and has not named it since.
func isRetired(h *reconcile.Host, choice fileChoice) bool {
	f := FilesIn(h.Store)
	name := retirementName(choice.Network, choice.File)
	for _, path := range []string{f.path(name), f.sparePath(name)} {
		dir, err := files.ReadRaw(path)
		if err != nil {
			continue
		}
		conflists, _ := conflist.Load(h.Features.Schema(), []string{string(dir)}) // After an error there are none.
		if cfg := configOf(conflists, choice.Network); cfg != nil {
			return FileOf(cfg) != choice.File
		}
	}
	return false
}

// noteRetirements notes each file that a conflist on disk has just displaced. It needs the host lock.
func noteRetirements(f Files, c reconcile.Change) error {
	for _, choice := range reconcile.EditsOf[fileChoice](c.Edits) {
		old := PartOf(c.Before).fileOf(choice.Network)
		displaces := choice.ConflistDir != "" && old != "" && old != choice.File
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
