package rtnl

import (
	"fmt"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/model"
)

// NSIDs lists the IDs that the host has for other namespaces.
func NSIDs() ([]model.NSID, error) {
	replies, err := request(unix.RTM_GETNSID, unix.NLM_F_DUMP, nl.NewRtGenMsg())
	if err != nil {
		return nil, fmt.Errorf("list namespaces: %w", err)
	}
	return parseNSIDs(replies)
}

// NSIDOf returns the ID of the namespace open at fd, or model.NoNSID.
func NSIDOf(fd int) (model.NSID, error) {
	replies, err := request(unix.RTM_GETNSID, 0, nl.NewRtGenMsg(), nl.NewRtAttr(unix.NETNSA_FD, nl.Uint32Attr(uint32(fd))))
	if err != nil {
		return model.NoNSID, err
	}
	ids, err := parseNSIDs(replies)
	if err != nil || len(ids) == 0 {
		return model.NoNSID, err
	}
	return ids[0], nil
}

// SetNSID gives the namespace open at fd an ID: any free one for model.NoNSID.
func SetNSID(fd int, id model.NSID) error {
	_, err := request(unix.RTM_NEWNSID, unix.NLM_F_ACK, nl.NewRtGenMsg(),
		nl.NewRtAttr(unix.NETNSA_FD, nl.Uint32Attr(uint32(fd))), nl.NewRtAttr(unix.NETNSA_NSID, nl.Uint32Attr(uint32(id))))
	return err
}

func parseNSIDs(replies [][]byte) ([]model.NSID, error) {
	var ids []model.NSID
	for _, reply := range replies {
		attrs, err := nl.ParseRouteAttrAsMap(reply[nl.NewRtGenMsg().Len():])
		if err != nil {
			return nil, err
		}
		if value := attrs[unix.NETNSA_NSID].Value; len(value) == 4 {
			ids = append(ids, model.NSID(nl.NativeEndian().Uint32(value)))
		}
	}
	return ids, nil
}
