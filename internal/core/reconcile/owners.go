package reconcile

import (
	"iter"

	"nomad-bridge-cni/internal/model"
)

// Owner says whether an attachment's container lives. The values are a public promise.
type Owner string

// The states of an owner.
const (
	OwnerAlive Owner = "alive"
	OwnerDead  Owner = "dead"
	// OwnerPending has an ADD or DEL under way, or one that died.
	OwnerPending Owner = "pending"
	// OwnerUnknown has a record that cannot be read.
	OwnerUnknown Owner = "unknown"
)

// Owners yields each attachment once. One whose record is damaged has only its key.
func (c Contents) Owners() iter.Seq2[*model.Attachment, Owner] {
	var damaged []*model.Attachment
	for _, key := range c.Damaged {
		id, ifName := key.Split()
		damaged = append(damaged, &model.Attachment{ContainerID: id, IfName: ifName})
	}
	groups := []struct {
		owner   Owner
		records []*model.Attachment
	}{
		{OwnerPending, c.Pending},
		{OwnerAlive, c.In(model.Attached)},
		{OwnerDead, c.In(model.Dead)},
		{OwnerUnknown, damaged},
	}
	return func(yield func(*model.Attachment, Owner) bool) {
		seen := map[model.Key]bool{}
		for _, group := range groups {
			for _, rec := range group.records {
				if seen[rec.Key()] {
					continue
				}
				seen[rec.Key()] = true
				if !yield(rec, group.owner) {
					return
				}
			}
		}
	}
}
