package ledger

import (
	"maps"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/model"
)

// Index is a long-lived process's view of the Ready folder. It reads a record only when
// its file has changed, and keeps only whose it is, its namespace and its interfaces.
type Index struct {
	Store Store

	mu    sync.Mutex
	files map[model.Key]indexed
	// version counts the changes seen.
	version uint64
}

type indexed struct {
	id fileID
	// rec is nil if the file is damaged.
	rec *model.Attachment
}

type fileID struct {
	inode   uint64
	changed unix.Timespec
}

// Records returns the outlines, which must not be changed, and a number that differs
// whenever they do.
func (x *Index) Records() (records []*model.Attachment, version uint64) {
	x.mu.Lock()
	defer x.mu.Unlock()
	keys, _ := x.Store.Keys(Ready) // a transaction reports it
	if x.files == nil {
		x.files = map[model.Key]indexed{}
	}
	maps.DeleteFunc(x.files, func(key model.Key, _ indexed) bool {
		_, stays := slices.BinarySearch(keys, key)
		if !stays {
			x.version++
		}
		return !stays
	})
	for _, key := range keys {
		var st unix.Stat_t
		if unix.Stat(x.Store.path(Ready, string(key)), &st) != nil {
			continue
		}
		file := x.files[key]
		if id := (fileID{st.Ino, st.Ctim}); id != file.id {
			file = indexed{id, x.outline(key)}
			x.files[key] = file
			x.version++
		}
		if file.rec != nil {
			records = append(records, file.rec)
		}
	}
	return records, x.version
}

func (x *Index) outline(key model.Key) *model.Attachment {
	rec, _ := x.Store.Get(Ready, key)
	if rec == nil {
		return nil
	}
	return &model.Attachment{
		ContainerID: rec.ContainerID, IfName: rec.IfName, Job: rec.Job, Network: model.Network{Name: rec.Network.Name},
		Phase: rec.Phase, Order: rec.Order, Sandbox: rec.Sandbox, Interfaces: rec.Interfaces,
	}
}
