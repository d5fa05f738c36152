// Package model holds the values that the other packages pass around. It does no I/O.
//
// Two of them are stored in the ledger: a Network is a conflist with the host's facts filled
// in, and an Attachment is one container on one network. Package desired turns those into
// Rules, Links and Zoning, which say what the host should have. A Syncer compares one part of
// the host with such a value, and answers with a Report.
package model
