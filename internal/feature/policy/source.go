package policy

import (
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/linux/textfile"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// newText returns the text that is to be in force in a realm. A faulty file leaves the last good
// one in force, and is an error only if there is none.
func newText(h *reconcile.Host, c reconcile.Change, d StoredRealm) (string, error) {
	if !isDue(c, d) {
		return d.Text, nil
	}
	text, err := readValid(d)
	switch {
	case err == nil:
		return text, nil
	case d.Text == "":
		return "", cnierr.Config.Errorf("policyFile: %w; nothing is attached until `%s policy check` passes the file",
			err, config.PluginName)
	case !c.LooksOnly:
		h.Tolerate("the last good policy stays in force", err)
	}
	return d.Text, nil
}

// isDue reports whether a transaction reads a realm's file: every thorough transaction does, and so
// does one that puts a network under the file, or that starts an ADD on one of its networks, or
// that has only the realm's spare to go by.
func isDue(c reconcile.Change, d StoredRealm) bool {
	if len(d.Networks) == 0 {
		return false
	}
	rec := reconcile.RecordPut(c.Edits)
	adding := rec != nil && rec.Phase == model.Adding && d.Network(rec.Network.Name) != nil
	chosen := slices.ContainsFunc(reconcile.EditsOf[fileChoice](c.Edits), func(choice fileChoice) bool { return choice.File == d.File })
	return c.Depth == reconcile.Thorough || adding || chosen || d.fromSpare
}

// readValid returns the text of a realm's file if that is a valid policy. It does not parse
// the text that is in force already.
func readValid(d StoredRealm) (string, error) {
	data, err := textfile.ReadRegular(d.File, spec.MaxSize)
	if err != nil {
		return "", err
	}
	text := string(data)
	if text != d.Text || text == "" {
		_, err = tables.Parse(d.File, text)
	}
	return text, err
}

// readPolicy returns the text of a file, if that is a valid policy.
func readPolicy(file string) (string, error) { return readValid(StoredRealm{File: file}) }
