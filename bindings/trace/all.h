/* SPDX-License-Identifier: GPL-2.0 */
/* What bindgen reads. */

#include "rnbd_srv.h"
#include "rtrs_clt.h"
#include "rtrs_srv.h"
