package ledger

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// domains is made on first use. Each file has a line of JSON, the index, and then the policy's text.
const domains Folder = "policies"

const domainSuffix = ".policy"

type domainV1 struct {
	Version int `json:"version"`
	model.StoredDomain
}

func (s Store) domainPath(file string) string {
	return filepath.Join(s.Dir, string(domains), cacheName(file)+domainSuffix)
}

// Domains returns the policy domains that can be read, in the order of their files.
func (s Store) Domains() (all []model.StoredDomain, err error) {
	dir := filepath.Join(s.Dir, string(domains))
	names, err := files.Names(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, s.ioError(err)
	}
	for _, name := range names {
		if !strings.HasSuffix(name, domainSuffix) {
			continue
		}
		data, err := files.ReadRaw(filepath.Join(dir, name))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, s.ioError(err)
		}
		var v domainV1
		if header, rest, _ := bytes.Cut(data, []byte{'\n'}); json.Unmarshal(header, &v) == nil && v.Version == version {
			v.Index, v.Text, _ = strings.Cut(string(rest), "\n")
			all = append(all, v.StoredDomain)
		}
	}
	slices.SortFunc(all, func(a, b model.StoredDomain) int { return strings.Compare(a.File, b.File) })
	return all, nil
}

// PutDomain stores a policy domain.
func (s Store) PutDomain(d model.StoredDomain) error {
	path := s.domainPath(d.File)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return s.ioError(err)
	}
	return s.write(path, append(config.Marshal(domainV1{version, d}), "\n"+d.Index+"\n"+d.Text...))
}

// DeleteDomain deletes what is stored of a policy file.
func (s Store) DeleteDomain(file string) error { return s.remove(s.domainPath(file)) }
