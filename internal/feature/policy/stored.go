package policy

import (
	"bytes"
	"encoding/json"
	"errors"
	"hash/crc32"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/logbook"
	"nomad-bridge-cni/internal/feature/policy/lookups"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/desired"
)

// A realm's file has a line of JSON, the index, and then the policy's text.
const (
	formatVersion = 1
	fileSuffix    = ".policy"
)

// storedV1 is the first line of a file.
type storedV1 struct {
	Version int `json:"version"`
	// Sum is the CRC-32 of the other lines. Release 1.1.0 wrote none.
	Sum *uint32 `json:"sum,omitempty"`
	StoredRealm
}

func realmName(policyFile string) string { return ledger.HashedName(policyFile) + fileSuffix }

// Read returns the realms, in the order of their policy files. It skips one of which neither the
// file nor the spare is whole and of this version.
func (f Files) Read() (Part, error) {
	part := Part{files: f}
	names, err := f.names(fileSuffix)
	for name := range names {
		d, ok := readRealm(f.path(name))
		if !ok {
			d, ok = readRealm(f.sparePath(name))
			d.fromSpare = true
		}
		if ok {
			part = part.withRealm(d)
		}
	}
	return part, err
}

func readRealm(path string) (d StoredRealm, ok bool) {
	data, _ := files.ReadRaw(path) // What cannot be read has no valid first line.
	header, rest, _ := bytes.Cut(data, []byte{'\n'})
	var v storedV1
	if err := json.Unmarshal(header, &v); err != nil || v.Version != formatVersion {
		return d, false
	}
	v.Index, v.Text, _ = strings.Cut(string(rest), "\n")
	if v.Sum == nil {
		_, err := tables.Parse(v.File, v.Text)
		return v.StoredRealm, err == nil
	}
	return v.StoredRealm, *v.Sum == crc32.ChecksumIEEE(rest)
}

// Put stores a realm. It needs the host lock.
func (f Files) Put(d StoredRealm) error {
	rest := []byte(d.Index + "\n" + d.Text)
	header := config.Marshal(storedV1{formatVersion, new(crc32.ChecksumIEEE(rest)), d})
	return f.write(realmName(d.File), slices.Concat(header, []byte{'\n'}, rest))
}

// Delete deletes the realm of a policy file. It needs the host lock.
func (f Files) Delete(policyFile string) error { return f.remove(realmName(policyFile)) }

// Load implements reconcile.Feature. The files are few and small, so every depth reads all of them.
// The labels are as many as the records, so a sample has none.
func (Feature) Load(h *reconcile.Host, depth reconcile.Depth, edits []reconcile.Edit) (desired.Part, error) {
	part, err := FilesIn(h.Store).Read()
	part.outdated = outdatedChoices(h, part, edits)
	if err != nil || len(part.Realms) == 0 || depth <= reconcile.Sample {
		return part, err
	}
	part.labelling, err = readLabelling()
	for _, d := range part.Realms {
		for _, n := range d.Networks {
			part.labelling = part.labelling.withOutsiders(n.Name, n.Unrecorded)
		}
	}
	return part, err
}

// Store implements reconcile.Feature. The labels come first: one that is left after its policy has
// ended would bring that back.
func (Feature) Store(h *reconcile.Host, c reconcile.Change) error {
	keepLogbook(h, c)
	f := FilesIn(h.Store)
	if err := noteRetirements(f, c); err != nil {
		return err
	}
	if err := storeLabels(c); err != nil || c.Depth < reconcile.Whole {
		return err
	}
	before := PartOf(c.Before)
	after := PartOf(c.After)
	// Putting every realm mends its file and its spare. Nothing is written where they are in order.
	for _, d := range slices.Concat(joinsBetween(before, after), after.Realms) {
		if err := f.Put(withCopies(d, c.After)); err != nil {
			return err
		}
	}
	// Only a change that is being taken back drops a realm outright.
	for _, d := range before.Realms {
		if after.realmWith(d.File) != nil {
			continue
		}
		if err := f.Delete(d.File); err != nil {
			return err
		}
	}
	f.removeOldSpares()
	return nil
}

// joinsBetween returns what to write before the realms of after. Every network joins its new realm
// before any leaves its old one, so that a crash in between leaves each under some policy.
func joinsBetween(before, after Part) (joins []StoredRealm) {
	for _, d := range after.Realms {
		var old StoredRealm
		if stored := before.realmWith(d.File); stored != nil {
			old = *stored
		}
		if len(d.networksNotIn(old)) > 0 {
			d.Networks = slices.Concat(d.Networks, old.networksNotIn(d))
			joins = append(joins, d)
		}
	}
	return joins
}

// Reset implements reconcile.Resetter.
func (Feature) Reset(store ledger.Store, _ desired.Snapshot, dryRun bool) (reconcile.Cleared, error) {
	if dryRun {
		return reconcile.Cleared{}, nil
	}
	f := FilesIn(store)
	f.removeOldSpares()
	names, err := f.names("")
	for name := range names {
		err = errors.Join(err, f.remove(name))
	}
	err = errors.Join(err, logbook.In(store).RemoveAll())
	return reconcile.Cleared{}, errors.Join(err, lookups.In(store).RemoveAllBut(nil))
}
