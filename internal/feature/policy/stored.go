package policy

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/desired"
)

// Files are the feature's files in the ledger, one for each domain. Each has a line of JSON, the
// index, and then the policy's text. docs/records.md describes them.
type Files struct{ store ledger.Store }

// FilesIn returns the feature's files in a ledger.
func FilesIn(store ledger.Store) Files { return Files{store} }

const (
	formatVersion = 1
	fileSuffix    = ".policy"
)

// storedV1 is the first line of a file.
type storedV1 struct {
	Version int `json:"version"`
	StoredDomain
}

// dir does not exist until a domain has been stored.
func (f Files) dir() string { return filepath.Join(f.store.Dir, "policies") }

func (f Files) path(policyFile string) string {
	return filepath.Join(f.dir(), ledger.HashedName(policyFile)+fileSuffix)
}

// Read returns the domains, in the order of their policy files. It skips a file whose first line is
// damaged or of another version. The tables of such a domain stay in force, as orphans.
func (f Files) Read() (Part, error) {
	part := Part{files: f}
	names, err := files.Names(f.dir())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return part, f.store.IOError(err)
	}
	for _, name := range names {
		if !strings.HasSuffix(name, fileSuffix) {
			continue
		}
		data, err := files.ReadRaw(filepath.Join(f.dir(), name))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return Part{files: f}, f.store.IOError(err)
		}
		if d, ok := decode(data); ok {
			part.Domains = append(part.Domains, d)
		}
	}
	slices.SortFunc(part.Domains, func(a, b StoredDomain) int { return strings.Compare(a.File, b.File) })
	return part, nil
}

func decode(data []byte) (d StoredDomain, ok bool) {
	header, rest, _ := bytes.Cut(data, []byte{'\n'})
	var v storedV1
	if err := json.Unmarshal(header, &v); err != nil || v.Version != formatVersion {
		return d, false
	}
	v.Index, v.Text, _ = strings.Cut(string(rest), "\n")
	return v.StoredDomain, true
}

// Put stores a domain. It needs the host lock.
func (f Files) Put(d StoredDomain) error {
	if err := os.MkdirAll(f.dir(), 0o700); err != nil {
		return f.store.IOError(err)
	}
	header := config.Marshal(storedV1{formatVersion, d})
	return f.store.Write(f.path(d.File), append(header, "\n"+d.Index+"\n"+d.Text...))
}

// Delete deletes the domain of a policy file. It needs the host lock.
func (f Files) Delete(policyFile string) error { return f.store.Remove(f.path(policyFile)) }

// Load implements reconcile.Feature. The files are few and small, so every depth reads all of them.
func (Feature) Load(h *reconcile.Host, _ reconcile.Depth, edits []reconcile.Edit) (desired.Part, error) {
	part, err := FilesIn(h.Store).Read()
	part.outdated = outdatedChoices(h, part, edits)
	return part, err
}

// Store implements reconcile.Feature.
func (Feature) Store(h *reconcile.Host, c reconcile.Change) error {
	before := PartOf(c.Before)
	after := PartOf(c.After)
	if err := noteRetirements(FilesIn(h.Store), c); err != nil {
		return err
	}
	for _, d := range writesBetween(before, after) {
		if err := FilesIn(h.Store).Put(d); err != nil {
			return err
		}
	}
	// Only a change that is being taken back drops a domain outright.
	for _, d := range before.Domains {
		if after.domainWith(d.File) != nil {
			continue
		}
		if err := FilesIn(h.Store).Delete(d.File); err != nil {
			return err
		}
	}
	return nil
}

// writesBetween returns the domains to write, in order. Every network joins its new domain before any
// leaves its old one, so that a crash in between leaves each under some policy.
func writesBetween(before, after Part) []StoredDomain {
	var joins, rest []StoredDomain
	for _, d := range after.Domains {
		old := before.domainWith(d.File)
		if old == nil {
			joins = append(joins, d)
			continue
		}
		if reflect.DeepEqual(*old, d) {
			continue
		}
		if len(d.networksNotIn(*old)) > 0 {
			leaving := old.networksNotIn(d)
			interim := d
			interim.Networks = slices.Concat(d.Networks, leaving)
			joins = append(joins, interim)
			if len(leaving) == 0 {
				continue
			}
		}
		rest = append(rest, d)
	}
	return slices.Concat(joins, rest)
}

// Reset implements reconcile.Resetter.
func (Feature) Reset(store ledger.Store, s desired.Snapshot, dryRun bool) (_ reconcile.Cleared, err error) {
	if dryRun {
		return reconcile.Cleared{}, nil
	}
	for _, d := range PartOf(s).Domains {
		err = errors.Join(err, FilesIn(store).Delete(d.File))
	}
	return reconcile.Cleared{}, errors.Join(err, FilesIn(store).forgetRetirements())
}
