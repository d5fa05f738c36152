package ledger

import (
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
)

// Index is a long-lived process's view of the Ready folder. It reads a record only when its file has
// changed, and keeps only an outline of it: whose it is, its namespace, interfaces and ports.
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

// fileID changes whenever a file is written or replaced.
type fileID struct {
	inode   uint64
	changed unix.Timespec
}

// Records returns the outlines, which must not be changed, and a number that differs
// whenever they do.
func (x *Index) Records() (records []*model.Attachment, version uint64) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.files == nil {
		x.files = map[model.Key]indexed{}
	}
	keys, _ := x.Store.Keys(Ready) // a transaction reports an error
	x.forgetAllBut(keys)
	for _, key := range keys {
		if rec := x.refresh(key); rec != nil {
			records = append(records, rec)
		}
	}
	return records, x.version
}

// Listed returns what tells whether a folder has changed since.
func (s Store) Listed(folder Folder) files.Listing { return files.Listed(s.dir(folder)) }

// IsCurrent reports whether an outline's file is unchanged. Unlike Records, it looks at no other.
func (x *Index) IsCurrent(outline *model.Attachment) bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.refresh(outline.Key()) == outline
}

func (x *Index) forgetAllBut(sortedKeys []model.Key) {
	for key := range x.files {
		if _, stays := slices.BinarySearch(sortedKeys, key); !stays {
			delete(x.files, key)
			x.version++
		}
	}
}

// refresh returns a record's outline, and reads its file again if that has changed. It returns nil
// for a file that is gone or damaged.
func (x *Index) refresh(key model.Key) *model.Attachment {
	var stat unix.Stat_t
	if err := unix.Stat(x.Store.path(Ready, string(key)), &stat); err != nil {
		return nil
	}
	id := fileID{inode: stat.Ino, changed: stat.Ctim}
	if id != x.files[key].id {
		x.files[key] = indexed{id: id, rec: x.outline(key)}
		x.version++
	}
	return x.files[key].rec
}

func (x *Index) outline(key model.Key) *model.Attachment {
	rec, _ := x.Store.Get(Ready, key)
	if rec == nil {
		return nil
	}
	return &model.Attachment{
		ContainerID: rec.ContainerID,
		IfName:      rec.IfName,
		Job:         rec.Job,
		Sandbox:     rec.Sandbox,
		Network:     model.Network{Name: rec.Network.Name},
		Phase:       rec.Phase,
		Order:       rec.Order,
		Interfaces:  rec.Interfaces,
		Ports:       rec.Ports,
	}
}
