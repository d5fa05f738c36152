package services

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// Files are the services in the ledger. They are on disk, so that names and addresses outlast a reboot while
// Nomad's servers are down. They are not forced there: what a power cut takes, Nomad tells again.
type Files struct{ dir string }

// FilesIn returns the feature's files in a ledger.
func FilesIn(store ledger.Store) Files { return Files{filepath.Join(store.DurableDir(), "services")} }

// Shard is the number of one of the files over which the services are spread. With a file for each service, reading
// them all would be slow. With a single file, every change would rewrite them all.
type Shard uint8

// Shards is how many there are.
const Shards = 256

// ShardOf returns the shard that holds a service.
func ShardOf(name catalog.Name) Shard { return Shard(name.Hash() >> 24) }

// Head is what is stored of the services as a whole. It is zero before anything has been.
type Head struct {
	// Revision is a new random number after each change.
	Revision uint32 `json:"revision"`
	// Complete means that Nomad's whole list has been read.
	Complete bool `json:"complete"`
}

const formatVersion = 1

type headV1 struct {
	Version int `json:"version"`
	Head
}

type shardV1 struct {
	Version  int               `json:"version"`
	Services []catalog.Service `json:"services"`
}

func (f Files) headPath() string { return filepath.Join(f.dir, "head.json") }

func (f Files) shardPath(shard Shard) string {
	return filepath.Join(f.dir, fmt.Sprintf("%02x.json", shard))
}

// Head returns the zero value if its file is missing or damaged.
func (f Files) Head() Head {
	data, _ := files.ReadRaw(f.headPath())
	var v headV1
	if json.Unmarshal(data, &v) != nil || v.Version != formatVersion {
		return Head{}
	}
	return v.Head
}

// Shard returns a shard's services. One that has none has no file.
func (f Files) Shard(shard Shard) ([]catalog.Service, error) {
	data, err := files.ReadRaw(f.shardPath(shard))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var v shardV1
	if err == nil {
		err = json.Unmarshal(data, &v)
	}
	if err == nil {
		err = v.check(shard)
	}
	if err != nil {
		return nil, cnierr.IO.Errorf("%s: %w; the agent writes it again", f.shardPath(shard), err)
	}
	return v.Services, nil
}

// check refuses a shard that is not sound. If the kernel rejected one of its elements, no other service would be written either.
func (v shardV1) check(shard Shard) error {
	if v.Version != formatVersion {
		return fmt.Errorf("it has format %d", v.Version)
	}
	for _, s := range v.Services {
		if ShardOf(s.Name) != shard {
			return fmt.Errorf("service %.200q belongs in another file", s.Name)
		}
		for _, i := range s.Instances {
			otherFamily := i.Via.To.IsValid() && i.Via.To.Addr().BitLen() != i.At.Addr().BitLen()
			if otherFamily {
				return fmt.Errorf("an instance of %.200q has addresses of two families", s.Name)
			}
		}
	}
	return nil
}

// Each passes every service that can be read to visit, in no order, without holding all of them in memory.
func (f Files) Each(visit func(catalog.Service)) (err error) {
	if !f.Exist() {
		return nil
	}
	for shard := range Shards {
		services, readErr := f.Shard(Shard(shard))
		err = errors.Join(err, readErr)
		for _, s := range services {
			visit(s)
		}
	}
	return err
}

// All returns the services, sorted by name. Beside an error it returns those that can be read.
func (f Files) All() (all []catalog.Service, err error) {
	err = f.Each(func(s catalog.Service) {
		s.Instances = slices.Clone(s.Instances) // The decoder has left room for more.
		for at := range s.Instances {
			i := &s.Instances[at]
			catalog.Share(&i.Job.Namespace, &i.Job.ID, &i.Job.Group, &i.Job.Alloc, &i.Node, (*string)(&i.State))
		}
		all = append(all, s)
	})
	slices.SortFunc(all, func(a, b catalog.Service) int { return a.Compare(b.Name) })
	return all, err
}

// Exist reports whether anything is stored.
func (f Files) Exist() bool {
	_, err := os.Lstat(f.dir)
	return !errors.Is(err, fs.ErrNotExist)
}

// Size returns the size of a shard's file, or 0 if it is missing. The agent uses it to notice a file that is lost or cut short.
func (f Files) Size(shard Shard) int64 {
	info, err := os.Stat(f.shardPath(shard))
	if err != nil {
		return 0
	}
	return info.Size()
}

// put needs the host lock. The head comes first, so that after a kill the kernel's revision is not the stored one.
func (f Files) put(head Head, shards map[Shard][]catalog.Service) error {
	store := ledger.Store{Dir: f.dir}
	if err := os.MkdirAll(f.dir, 0o700); err != nil {
		return store.IOError(err)
	}
	err := store.Write(f.headPath(), config.Marshal(headV1{formatVersion, head}))
	for shard, services := range shards {
		switch {
		case err != nil:
		case len(services) == 0:
			err = store.Remove(f.shardPath(shard))
		default:
			err = store.Write(f.shardPath(shard), config.Marshal(shardV1{formatVersion, services}))
		}
	}
	return err
}

// deleteAll needs the host lock.
func (f Files) deleteAll() error { return cnierr.IO.Wrap(os.RemoveAll(f.dir)) }
